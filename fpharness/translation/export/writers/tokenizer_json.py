"""Converts our sentencepiece tokenizer to a Hugging Face ``tokenizers`` pipeline, including our text clean-up.

We cannot use the sentencepiece classes of transformers: each adds its own special tokens, and none cleans text our way.
"""

import re
from typing import Any

from sentencepiece.sentencepiece_model_pb2 import ModelProto, TrainerSpec  # type: ignore[attr-defined]
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

from fpharness.errors import InputError
from fpharness.translation.data.tokenizers.learnt import SPACE_MARK, STAND_IN
from fpharness.translation.export.writers.portable import PortableModel

_SPACES = r"[\s\x00\x1c-\x1f]+"  # NUL, and everything that str.split treats as whitespace
# str.lower turns a sigma at the end of a word into ς, but the Lowercase normalizer does not.
_FINAL_SIGMA = r"\p{Cased}\p{Case_Ignorable}*\KΣ(?!\p{Case_Ignorable}*\p{Cased})"
_PIECE = ModelProto.SentencePiece


def convert_tokenizer(model: PortableModel) -> PreTrainedTokenizerFast:
    proto, ids = ModelProto.FromString(model.tokenizer.model), model.vocabulary
    if proto.trainer_spec.model_type == TrainerSpec.WORD or proto.trainer_spec.treat_whitespace_as_suffix:
        raise InputError(
            "transformers cannot hold a sentencepiece model of whole words, or one that treats spaces as suffixes. "
            "Use --format ctranslate2 or --format onnx."
        )
    pad, start, end = (model.pieces[i] for i in (ids.pad, ids.start, ids.end))
    symbols = sorted(
        (piece.piece for piece in proto.pieces if piece.type == _PIECE.USER_DEFINED), key=len, reverse=True
    )
    pipeline = Tokenizer(_subword_model(proto, model, symbols))
    pipeline.normalizer = _normalizer(proto, model.tokenizer.lowercase)
    pipeline.pre_tokenizer = _pre_tokenizer(proto, model, symbols)
    pipeline.post_processor = processors.TemplateProcessing(
        single=[start, "$A", end], special_tokens=[(start, ids.start), (end, ids.end)]
    )
    pipeline.decoder = _decoder(proto, model.pieces[ids.unknown])
    return PreTrainedTokenizerFast(
        tokenizer_object=pipeline,
        pad_token=pad,
        bos_token=start,
        eos_token=end,
        split_special_tokens=True,  # treat a literal "</s>" in the input as ordinary text
        clean_up_tokenization_spaces=False,
        model_max_length=model.positions,
        model_input_names=["input_ids", "attention_mask"],
    )


def _subword_model(proto: Any, model: PortableModel, symbols: list[str]) -> models.Model:
    fallback, unknown = proto.trainer_spec.byte_fallback, model.vocabulary.unknown
    scores = {piece.piece: piece.score for piece in proto.pieces if piece.type == _PIECE.NORMAL}
    if proto.trainer_spec.model_type == TrainerSpec.UNIGRAM:
        return models.Unigram([(piece, scores.get(piece, 0.0)) for piece in model.pieces], unknown, fallback)
    # sentencepiece stores no merge list: it joins the two neighbors that form the best-scoring piece. So every way to
    # cut a piece in two is a merge, ranked by that piece's score.
    cuts = ((piece[:i], piece[i:]) for piece in sorted(scores, key=lambda p: -scores[p]) for i in range(1, len(piece)))
    return models.BPE(
        {piece: number for number, piece in enumerate(model.pieces)},
        [(left, right) for left, right in cuts if left in scores and right in scores],
        unk_token=model.pieces[unknown],
        fuse_unk=True,
        byte_fallback=fallback,
        ignore_merges=bool(symbols),
    )


def _pre_tokenizer(proto: Any, model: PortableModel, symbols: list[str]) -> pre_tokenizers.PreTokenizer:
    """Keep user-defined symbols whole. Split literal text like "<s>", so that it cannot match a special token."""
    steps = [pre_tokenizers.Split(Regex("|".join(map(re.escape, symbols))), "isolated")] if symbols else []
    if proto.trainer_spec.model_type == TrainerSpec.UNIGRAM:  # BPE has no merges that produce such tokens
        names = set(model.pieces) - {p.piece for p in proto.pieces if p.type in (_PIECE.NORMAL, _PIECE.USER_DEFINED)}
        last_letters = "|".join(rf"{re.escape(name[:-1])}\K{re.escape(name[-1])}" for name in sorted(names))
        steps.append(pre_tokenizers.Split(Regex(last_letters), "merged_with_next"))
    return pre_tokenizers.Sequence(steps)


def _normalizer(proto: Any, lowercase: bool) -> normalizers.Normalizer:
    replace, rules = normalizers.Replace, proto.normalizer_spec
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


def _decoder(proto: Any, unknown: str) -> decoders.Decoder:
    replace = decoders.Replace
    return decoders.Sequence(
        [
            replace(unknown, proto.trainer_spec.unk_surface),
            replace(SPACE_MARK, " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            replace(STAND_IN, SPACE_MARK),
            replace(Regex(_SPACES), " "),
            replace(Regex(r"\A | \z"), ""),
        ]
    )
