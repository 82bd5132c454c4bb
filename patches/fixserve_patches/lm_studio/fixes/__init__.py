"""The fixes of LM Studio's engine, each in the module that is named as its id."""
