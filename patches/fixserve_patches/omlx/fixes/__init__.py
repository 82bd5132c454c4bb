"""The fixes of oMLX, each in the module that is named as its id."""
