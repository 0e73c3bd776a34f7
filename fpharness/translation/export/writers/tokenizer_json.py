"""Our tokenizer as a pipeline of the tokenizers library, with the clean-up of text built in.

The stock sentencepiece classes of transformers each add their own special tokens, and none cleans text as we do.
"""

import re
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from fpharness.errors import InputError
from fpharness.translation.data.tokenizers.learnt import SPACE_MARK, STAND_IN
from fpharness.translation.export.writers.portable import PortableModel

_SPACES = r"[\s\x00\x1c-\x1f]+"  # what str.split takes for white space, and NUL
_FINAL_SIGMA = (
    r"\p{Cased}\p{Case_Ignorable}*\KΣ(?!\p{Case_Ignorable}*\p{Cased})"  # str.lower knows it; Lowercase does not
)
_PIECE = ModelProto.SentencePiece


def convert_tokenizer(model: PortableModel) -> PreTrainedTokenizerFast:
    file, ids = ModelProto.FromString(model.tokenizer.model), model.vocabulary
    if file.trainer_spec.model_type == TrainerSpec.WORD or file.trainer_spec.treat_whitespace_as_suffix:
        raise InputError(
            "transformers cannot hold a sentencepiece model of whole words, or one that puts spaces last. "
            "Use --format ctranslate2 or --format onnx."
        )
    pad, start, end = (model.pieces[i] for i in (ids.pad, ids.start, ids.end))
    symbols = sorted((piece.piece for piece in file.pieces if piece.type == _PIECE.USER_DEFINED), key=len, reverse=True)
    pipeline = Tokenizer(_splitter(file, model, symbols))
    pipeline.normalizer = _normalizer(file, model.tokenizer.lowercase)
    pipeline.pre_tokenizer = _boundaries(file, model, symbols)
    pipeline.post_processor = processors.TemplateProcessing(
        single=[start, "$A", end], special_tokens=[(start, ids.start), (end, ids.end)]
    )
    pipeline.decoder = _decoder(file, model.pieces[ids.unknown])
    return PreTrainedTokenizerFast(
        tokenizer_object=pipeline,
        pad_token=pad,
        bos_token=start,
        eos_token=end,
        split_special_tokens=True,  # a "</s>" in the text is text
        clean_up_tokenization_spaces=False,
        model_max_length=model.positions,
        model_input_names=["input_ids", "attention_mask"],
    )


def _splitter(file: Any, model: PortableModel, symbols: list[str]) -> models.Model:
    fallback, unknown = file.trainer_spec.byte_fallback, model.vocabulary.unknown
    scores = {piece.piece: piece.score for piece in file.pieces if piece.type == _PIECE.NORMAL}
    if file.trainer_spec.model_type == TrainerSpec.UNIGRAM:
        return models.Unigram([(piece, scores.get(piece, 0.0)) for piece in model.pieces], unknown, fallback)
    # sentencepiece joins the two neighbours whose union scores best, so every way to cut a piece in two is a merge.
    cuts = ((piece[:i], piece[i:]) for piece in sorted(scores, key=lambda p: -scores[p]) for i in range(1, len(piece)))
    return models.BPE(
        {piece: number for number, piece in enumerate(model.pieces)},
        [(left, right) for left, right in cuts if left in scores and right in scores],
        unk_token=model.pieces[unknown],
        fuse_unk=True,
        byte_fallback=fallback,
        ignore_merges=bool(symbols),
    )


def _boundaries(file: Any, model: PortableModel, symbols: list[str]) -> pre_tokenizers.PreTokenizer:
    """A user-defined symbol is one piece wherever it stands, and the name of a special token or a byte never is."""
    steps = [pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated")] if symbols else []
    if file.trainer_spec.model_type == TrainerSpec.UNIGRAM:  # BPE has no merge that leads to such a name
        names = set(model.pieces) - {p.piece for p in file.pieces if p.type in (_PIECE.NORMAL, _PIECE.USER_DEFINED)}
        last_letters = "|".join(rf"{re.escape(name[:-1])}\K{re.escape(name[-1])}" for name in sorted(names))
        steps.append(pre_tokenizers.Split(Regex(last_letters), "merged_with_next"))
    return pre_tokenizers.Sequence(steps)


def _normalizer(file: Any, lowercase: bool) -> normalizers.Normalizer:
    replace, rules = normalizers.Replace, file.normalizer_spec
    trim = replace(Regex(r"\A +| +\z"), "")
    steps = [replace("\ufeff", ""), replace(Regex(_SPACES), " "), trim, normalizers.NFC()]
    if lowercase:
        steps += [replace(Regex(_FINAL_SIGMA), "ς"), normalizers.Lowercase()]
    steps.append(replace(SPACE_MARK, STAND_IN))
    if rules.precompiled_charsmap:
        steps.append(normalizers.Precompiled(rules.precompiled_charsmap))
        if rules.remove_extra_whitespaces:
            steps += [replace(Regex(" +"), " "), trim]
    if rules.add_dummy_prefix:
        steps.append(normalizers.Prepend(" "))
    return normalizers.Sequence([*steps, replace(" ", SPACE_MARK)])


def _decoder(file: Any, unknown: str) -> decoders.Decoder:
    replace = decoders.Replace
    return decoders.Sequence(
        [
            replace(unknown, file.trainer_spec.unk_surface),
            replace(SPACE_MARK, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            replace(STAND_IN, SPACE_MARK),
            replace(Regex(_SPACES), " "),
            replace(Regex(r"\A | \z"), ""),
        ]
    )
