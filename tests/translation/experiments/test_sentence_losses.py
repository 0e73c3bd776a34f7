"""What a run keeps for ``compare``: the nudge of the control, and the loss of each validation sentence."""

from pathlib import Path

import pytest
import torch
from runs import events, sets

from fpharness.machine.world import World
from fpharness.observer import SILENT
from fpharness.run.files.example_losses import FOLDER, ExampleLosses, kept_in
from fpharness.run.files.folder import RunFolder
from fpharness.translation.data.corpus import load_corpus
from fpharness.translation.data.tokenizers.learnt import tokenizer_for
from fpharness.translation.recipe.files import changed, load_recipe
from fpharness.translation.stored.opening import recipe_of, weights_of
from fpharness.translation.stored.translator import load_engine
from fpharness.translation.training.feed import TrainingData
from fpharness.translation.training.strategies import DataParallel
from fpharness.translation.training.trainer import Trainer


@pytest.mark.parametrize("fine_tuning", [False, True])
def test_the_nudge_moves_every_initial_weight_by_a_millionth(tiny, trained, fine_tuning):
    recipe = load_recipe(str(tiny), {})
    corpus = load_corpus(recipe.data, SILENT)
    data = TrainingData(corpus, tokenizer_for(corpus, recipe.tokenizer, SILENT), recipe, SILENT)
    found = []
    for nudge in (None, 1e-6):
        trainer = Trainer(changed(recipe, {"train.nudge": nudge}), data, DataParallel(World(torch.device("cpu"))))
        if fine_tuning:
            trainer.start_from(weights_of(RunFolder(trained), "last", recipe, SILENT)[0])
        found.append(torch.cat([weight.double().flatten() for weight in trainer.weights().values()]))
    shares = (found[1] / found[0] - 1)[found[0].abs() > 1e-20]
    assert shares.abs().min() > 0.9e-6 and shares.abs().max() < 1.1e-6 and abs(shares.mean()) < 1e-7


def test_kept_losses_are_those_of_each_sentence_alone_and_fp32_drops_the_layers(cli, tiny):
    options = sets("validation.sentence_losses_every=5")
    cli("train", tiny, "--precision", "fp16", "--layer", "decoder=bf16", "--out", "run", *options)
    kept = kept_in(Path("run", FOLDER))
    assert sorted(kept) == [5, 10, 11, 12]  # an epoch ends at 11, and the run at 12
    losses = ExampleLosses.read(kept[12])
    validation = events("run", "validation")[-1]
    assert sum(losses.own_precision) / sum(losses.tokens) == pytest.approx(validation["nll"], abs=1e-5)

    run = RunFolder(Path("run"))
    engine, _ = load_engine(run, recipe_of(run), SILENT, checkpoint="last", precision="fp32")
    expected = []
    for pair in load_corpus(recipe_of(run).data, SILENT).val:
        source, target = (torch.tensor([ids]) for ids in engine.tokenizer.encode(pair))
        expected.append(engine.model(source, target, torch.arange(target.shape[1] - 1))[0].item())
    assert losses.in_fp32 == pytest.approx(expected, rel=1e-5)
    assert losses.own_precision != pytest.approx(expected, rel=1e-5)
