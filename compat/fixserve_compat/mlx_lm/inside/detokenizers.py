"""Feeds the detokenizers of an MLX library. Runs in that library's Python."""

from importlib import import_module


def misread_characters(package: str) -> dict[str, list[str]]:
    """Feed each detokenizer text that holds every byte of valid UTF-8, a byte for each token."""
    module = import_module(f"{package}.tokenizer_utils")
    tokenizers = import_module("tokenizers")
    transformers = import_module("transformers")
    alphabet = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    letters = {letter: n for n, letter in enumerate(sorted(alphabet.alphabet()))}
    byte_level = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    byte_level.pre_tokenizer = alphabet
    byte_level.decoder = tokenizers.decoders.ByteLevel()
    numbers = {f"<0x{byte:02X}>": byte for byte in range(256)}
    with_fallback = tokenizers.Tokenizer(tokenizers.models.BPE(numbers, [], byte_fallback=True))
    with_fallback.decoder = tokenizers.decoders.ByteFallback()

    points = [*range(0x800), *range(0x800, 0xD800, 0x800), *range(0xE000, 0x110000, 0x1000)]
    misread: dict[str, list[str]] = {}
    for kind, backend in (("BPE", byte_level), ("SPM", with_fallback), ("Naive", byte_level)):
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend)
        detokenizer = getattr(module, f"{kind}StreamingDetokenizer")(tokenizer)
        misread[kind] = []
        for text in (f"a{chr(point)}b" for point in points):
            detokenizer.reset()
            for token in backend.encode(text).ids:
                detokenizer.add_token(token)
            detokenizer.finalize()
            if detokenizer.text != text:
                misread[kind].append(text)
    return misread
