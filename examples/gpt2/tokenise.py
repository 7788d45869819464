#!/usr/bin/env python3
"""Turns a UTF-8 text into the file of tokens that the gpt2 example trains on."""

import argparse
import sys
from pathlib import Path

import numpy
from safetensors.numpy import save
from tokenizers import Tokenizer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="the model's folder, with tokenizer.json")
    parser.add_argument("text", type=Path)
    parser.add_argument("tokens", type=Path, help="the safetensors file to write")
    arguments = parser.parse_args()
    try:
        tokenizer = Tokenizer.from_str((arguments.model / "tokenizer.json").read_text("utf-8"))
        tokenizer.no_truncation()
        parts = [numpy.empty(0, numpy.int32)]
        with arguments.text.open(encoding="utf-8-sig") as text:
            # The tokenizer takes a hundred times the memory of what it is given.
            while lines := text.readlines(1 << 20):
                parts.append(numpy.array(tokenizer.encode("".join(lines)).ids, numpy.int32))
        tokens = numpy.concatenate(parts)
        arguments.tokens.write_bytes(save({"tokens": tokens}))
    except UnicodeDecodeError:
        sys.exit(f"tokenise.py: {arguments.text} is not UTF-8; save it in that encoding")
    except OSError as error:
        sys.exit(f"tokenise.py: {error}")
    print(f"{len(tokens)} tokens")


if __name__ == "__main__":
    main()
