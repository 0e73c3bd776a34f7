"""A tiny Hugging Face model of each family, with random weights and a tokenizer of the family's own class."""

import io
import json
from functools import cache

import sentencepiece
import torch
import transformers as hf

from fpharness.translation.data.demo import demo_corpus

PAIRS = [pair for pair in demo_corpus()["train"] if len(pair[0]) < 40][:200]
LANGUAGES = {
    "m2m100": ("fr", "de"),
    "nllb": ("fra_Latn", "deu_Latn"),
    "mbart": ("fr_XX", "de_DE"),
    "mbart50": ("fr_XX", "de_DE"),
}
FAMILIES = ["t5", "flan", "marian", *LANGUAGES]
_FAIRSEQ = ["<s>", "<pad>", "</s>", "<unk>"]


@cache
def _sentencepiece(*sides):
    model = io.BytesIO()
    lines = (pair[side] for pair in PAIRS for side in sides)
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_writer=model, vocab_size=150, hard_vocab_limit=False, minloglevel=2
    )
    pieces = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    return model.getvalue(), [(pieces.id_to_piece(i), pieces.get_score(i)) for i in range(3, len(pieces))]


def _write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return str(path)


def _tokenizer(family, folder):
    model, scored = _sentencepiece(0, 1)
    numbered = lambda pieces: {piece: i for i, piece in enumerate(dict.fromkeys(pieces))}  # noqa: E731
    if family in ("t5", "flan"):
        return hf.T5Tokenizer(vocab=[("<pad>", 0.0), ("</s>", 0.0), ("<unk>", 0.0), *scored], extra_ids=0)
    if family == "marian":
        sides = [_sentencepiece(side) for side in (0, 1)]
        vocabulary = numbered(["</s>", "<unk>", *(piece for _, own in sides for piece, _ in own), "<pad>"])
        files = zip(("source.spm", "target.spm", "vocab.json"), (sides[0][0], sides[1][0], vocabulary), strict=True)
        return hf.MarianTokenizer(*(_write(folder / name, content) for name, content in files))
    if family == "m2m100":
        vocabulary = numbered([*_FAIRSEQ, *(piece for piece, _ in scored)])
        files = _write(folder / "vocab.json", vocabulary), _write(folder / "sentencepiece.bpe.model", model)
        return hf.M2M100Tokenizer(*files)
    if family == "nllb":
        return hf.NllbTokenizer(vocab=numbered([*_FAIRSEQ, *sorted({c for piece, _ in scored for c in piece})]))
    codes = (
        hf.models.mbart.tokenization_mbart if family == "mbart" else hf.models.mbart50.tokenization_mbart50
    ).FAIRSEQ_LANGUAGE_CODES
    vocabulary = [*((token, 0.0) for token in _FAIRSEQ), *scored, *((token, 0.0) for token in [*codes, "<mask>"])]
    return (hf.MBartTokenizer if family == "mbart" else hf.MBart50Tokenizer)(vocab=vocabulary)


def _config(family, tokenizer):
    size = len(tokenizer) + 108 * (family == "m2m100")  # its length leaves out the languages
    ids = {"vocab_size": size, "pad_token_id": tokenizer.pad_token_id, "eos_token_id": tokenizer.eos_token_id}
    if family in ("t5", "flan"):
        own = {"feed_forward_proj": "gated-gelu", "tie_word_embeddings": False} if family == "flan" else {}
        sizes = {"d_model": 16, "d_ff": 32, "d_kv": 8, "num_heads": 2, "num_layers": 2, "initializer_factor": 3.0}
        return hf.T5Config(**ids, **sizes, **own, decoder_start_token_id=0, dropout_rate=0.05)
    sizes = {"d_model": 16, "max_position_embeddings": 64, "init_std": 0.5, "scale_embedding": family == "marian"}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    if family == "marian":
        return hf.MarianConfig(**ids, **sizes, decoder_start_token_id=tokenizer.pad_token_id, forced_eos_token_id=None)
    if family in ("m2m100", "nllb"):
        return hf.M2M100Config(**ids, **sizes, decoder_start_token_id=2)
    return hf.MBartConfig(
        **ids, **sizes, decoder_start_token_id=None if family == "mbart" else 2, forced_eos_token_id=None
    )


def save_tiny(family, folder):
    """Returns ``folder``."""
    folder.mkdir()
    torch.manual_seed(0)
    tokenizer = _tokenizer(family, folder)
    model = hf.AutoModelForSeq2SeqLM.from_config(_config(family, tokenizer))
    model.get_input_embeddings().weight.data /= 4  # or each token would just predict itself
    if family == "flan":
        model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight) / 4)
    if hasattr(model, "final_logits_bias"):
        model.final_logits_bias.normal_(std=0.1)
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return folder


def save_two_vocabularies(folder):
    """A Marian model with a vocabulary and embeddings for each side. Returns ``folder``."""
    joint = save_tiny("marian", folder.with_name("joint"))
    *pieces, pad = json.loads((joint / "vocab.json").read_bytes())
    targets = {piece: i for i, piece in enumerate([*pieces[:2], *reversed(pieces[2:]), pad, "č"])}
    files = (str(joint / name) for name in ("source.spm", "target.spm", "vocab.json"))
    targets_file = _write(joint / "targets.json", targets)
    hf.MarianTokenizer(*files, target_vocab_file=targets_file, separate_vocabs=True).save_pretrained(folder)
    config = hf.AutoConfig.from_pretrained(
        joint, share_encoder_decoder_embeddings=False, decoder_vocab_size=len(targets)
    )
    hf.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    return folder


def save_fsmt(folder, tied):
    """An FSMT model that reads characters. Unless it is ``tied``, each side numbers them in its own way."""
    folder.mkdir()
    torch.manual_seed(0)
    characters = sorted({*"".join(map("".join, PAIRS))} - {" "})
    pieces = [character + end for character in characters for end in ("", "</w>")]
    sides = {"src": [*pieces, "er"], "tgt": [*pieces, "er"] if tied else ["er", *reversed(pieces)]}
    sides["src"] += [] if tied else ["x", "y"]
    vocabularies = {side: dict.fromkeys([*_FAIRSEQ, *own]) for side, own in sides.items()}
    files = [
        _write(folder / f"vocab-{side}.json", {piece: i for i, piece in enumerate(own)})
        for side, own in vocabularies.items()
    ]
    hf.FSMTTokenizer(["en", "de"], *files, _write(folder / "merges.txt", b"e r 1\n")).save_pretrained(folder)
    sizes = {f"{side}_vocab_size": len(own) for side, own in vocabularies.items()}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 2, f"{side}_ffn_dim": 32}
    config = hf.FSMTConfig(**sizes, d_model=16, init_std=0.5, tie_word_embeddings=tied, forced_eos_token_id=None)
    hf.FSMTForConditionalGeneration(config).save_pretrained(folder)
    return folder


def language_keys(family):
    sides = zip(("source", "target"), LANGUAGES.get(family, ()), strict=False)
    return [f"tokenizer.{side}_language={code}" for side, code in sides]


def load_original(family, folder):
    """The model, its tokenizer, and the options of ``generate`` that the family's own manual gives."""
    languages = dict(zip(("src_lang", "tgt_lang"), LANGUAGES.get(family, ()), strict=False))
    tokenizer, options = hf.AutoTokenizer.from_pretrained(folder, **languages), {}
    if languages:
        code = languages["tgt_lang"]
        token = tokenizer.get_lang_id(code) if family == "m2m100" else tokenizer.convert_tokens_to_ids(code)
        options = {"decoder_start_token_id" if family == "mbart" else "forced_bos_token_id": token}
    return hf.AutoModelForSeq2SeqLM.from_pretrained(folder).eval(), tokenizer, options
