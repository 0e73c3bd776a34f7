"""``with_ctranslate2.py MODEL LINES SETTINGS`` tokenizes, translates and detokenizes all the lines in each turn."""

import json
import sys
from pathlib import Path

import ctranslate2
import sentencepiece

if __name__ == "__main__":
    folder, lines, settings = sys.argv[1], json.loads(Path(sys.argv[2]).read_bytes()), json.loads(sys.argv[3])
    translator = ctranslate2.Translator(folder, **settings["model"])
    tokenizer = sentencepiece.SentencePieceProcessor(model_file=f"{folder}/tokenizer.model")
    for _ in sys.stdin:
        results = translator.translate_batch(tokenizer.encode(lines, out_type=str), **settings["search"])
        sys.stdout.write(json.dumps([tokenizer.decode(result.hypotheses[0]) for result in results]) + "\n")
        sys.stdout.flush()
