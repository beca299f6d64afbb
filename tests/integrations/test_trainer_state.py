"""What a Trainer's step holds besides the usual, and which step a run starts and ends with."""

import json
import random
import shutil
from pathlib import Path

import numpy as np
import pytest
from ckpt_cli.main import main

import ckpt
from ckpt.saving.capture import Buffer
from tests.integrations.test_trainer import BEST, damage, job, pytestmark, run, steps_of
from tests.support import assert_same

__all__ = ["job", "pytestmark", "run"]


def command(*arguments):
    try:
        main(list(map(str, arguments)))
    except SystemExit as stop:
        return stop.code
    return 0


def resumed_with_other_seed(job, folder, model, **settings):
    """`model` takes a seed for what starts at random, which the resumed run has another of."""
    run, settings = folder / "run", {"max_steps": 4} | settings
    plain = job.trained(folder / "plain", model=lambda: model(1), **settings)
    job.preempted(run, run, model=lambda: model(1), signal_in=2, **settings)
    resumed = job.trained(run, run, model=lambda: model(2), **settings)
    job.assert_same_training(resumed, plain)
    return resumed, {key.removeprefix("base_model.model.") for key in ckpt.load_tree(run)["model"]}


@pytest.mark.parametrize(
    ("size", "tied", "options"),
    [
        (34, False, {}),
        (34, True, {}),
        (34, False, {"modules_to_save": ["embed_tokens", "lm_head"]}),
        (34, False, {"target_modules": ["embed_tokens", "q_proj"]}),
        (32, False, {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
        (32, True, {"target_modules": ["embed_tokens", "q_proj"]}),
        (32, False, {}),
    ],
    ids=str,
)
def test_a_step_has_the_embeddings_that_peft_saves(job, tmp_path, run, size, tied, options):
    (config := job.llama().config).tie_word_embeddings = tied
    job.transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")

    def model(seed):
        base = job.transformers.LlamaForCausalLM.from_pretrained(tmp_path / "base")
        job.transformers.set_seed(seed)
        base.resize_token_embeddings(size, mean_resizing=False)
        return job.peft.get_peft_model(base, job.peft.LoraConfig(r=2, **options))

    resumed, names = resumed_with_other_seed(job, tmp_path, model)
    assert any("embed_tokens" in name for name in names) == (size == 34 or bool(options))
    assert not any("mlp" in name for name in names)
    model(3).save_pretrained(like := tmp_path / "like")
    resumed.save_model(tmp_path / "expected")
    converting = ["convert", run, f"{tmp_path}/new/", "--subtree", "model", "--like", like]
    if size == 34 and "target_modules" in options:  # PEFT leaves out the new rows of the head
        assert command(*converting)
        converting += ["--exclude", "*lm_head*"]
    assert not command(*converting)
    assert_same(ckpt.load(tmp_path / "new"), ckpt.load(tmp_path / "expected"))


def test_what_from_pretrained_made_at_random_is_saved(job, tmp_path, run, capsys):
    library = job.transformers
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = library.BertConfig(vocab_size=32, num_hidden_layers=1, **sizes)
    library.BertForMaskedLM(config).save_pretrained(tmp_path / "base")

    def model(seed):
        library.set_seed(seed)
        base = library.BertForSequenceClassification.from_pretrained(tmp_path / "base")
        return job.peft.get_peft_model(base, job.peft.LoraConfig(r=2, task_type="SEQ_CLS"))

    texts = [text | {"labels": place % 2} for place, text in enumerate(job.TEXTS)]
    _, names = resumed_with_other_seed(job, tmp_path, model, train_dataset=texts)
    frozen = {name.rpartition(".")[0] for name in names if ".default." not in name}
    assert frozen == {"bert.pooler.dense", "classifier.original_module"}
    model(3).save_pretrained(like := tmp_path / "like")
    converting = "convert", run, f"{tmp_path}/new/", "--subtree", "model", "--like", like
    assert command(*converting) and "have started at random" in capsys.readouterr().err
    assert not command(*converting, "--exclude", "*pooler*")


def test_a_frozen_weight_in_the_optimizer_is_saved_once_it_trains(job, tmp_path, run, torch):
    class Thawing(job.Trainer):
        def create_optimizer(self, *_):
            self.optimizer = self.optimizer or torch.optim.AdamW(self.model.parameters())
            return self.optimizer

        def training_step(self, *arguments):
            self.model.get_input_embeddings().requires_grad_(self.state.global_step > 4)
            return super().training_step(*arguments)

    def make(*arguments, **settings):
        (trainer := job.make(*arguments, kind=Thawing, **settings)).create_optimizer()
        return trainer

    def frozen(step):
        keys = ckpt.load_tree(run / f"ckpt-{step}")["model"]
        return [key.split(".")[-2] for key in keys if "lora_" not in key and "lm_head" not in key]

    job.assert_resumes(tmp_path, [4, 7], make=make, model=job.lora)
    assert (frozen(4), frozen(6)) == ([], ["embed_tokens"])


@pytest.mark.parametrize("stop", [None, 10])
def test_a_base_that_changed_is_never_dropped_or_mixed(job, tmp_path, run, capsys, stop):
    class Merging(job.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            for name, each in model.named_parameters():
                each.data *= 2 if state.global_step == 8 and "base_layer" in name else 1

    settings = {"model": job.lora, "callbacks": [Merging], **BEST}
    if stop:
        job.preempted(run, run, signal_in=stop, **settings)
    with pytest.raises(ckpt.FailedPreconditionError, match=r"ckpt-6 lacks .* changed only later"):
        job.trained(run, run, **settings)
    ckpt.restore(run / "ckpt-6", {"model": (best := job.lora())}, strict=False)
    best.save_pretrained(like := tmp_path / "like")
    converting = f"{tmp_path}/new/", "--subtree", "model", "--like", like
    assert command("convert", run, *converting) and "base model too" in capsys.readouterr().err
    assert not command("convert", run / "ckpt-6", *converting)
    assert_same(ckpt.load(tmp_path / "new"), ckpt.load(like))


def test_a_trainers_other_modules_and_buffered_inputs_resume(job, tmp_path, run):
    job.assert_resumes(tmp_path, [2, 5, 7], kind=job.Following)
    assert "self.reference" not in ckpt.load_tree(run / "ckpt-3")
    assert [name for name in ckpt.load_tree(run) if "self" in name] == ["self.reference"]
    with pytest.raises(ckpt.FailedPreconditionError, match=r"differs in 'self\.teachers\.0/"):
        job.trained(run, run, kind=lambda *a, **k: job.Following(*a, teacher=3, **k))


def test_a_second_optimizer_and_a_gradient_that_is_never_cleared_resume(job, tmp_path, run, torch):
    class Criticized(job.Trainer):
        def __init__(self, *arguments, **settings):
            super().__init__(*arguments, **settings)
            self.critic, self.scale = torch.nn.Linear(1, 1), torch.nn.Parameter(torch.ones(()))
            self.critics_optimizer = torch.optim.Adam(self.critic.parameters(), 0.1)
            self.optimizer = torch.optim.Adam([*self.model.parameters(), self.scale], 0.01)

        def compute_loss(self, *arguments, **settings):
            self.critics_optimizer.step()
            self.critics_optimizer.zero_grad()
            loss = super().compute_loss(*arguments, **settings)
            return self.critic(loss[None]).square().sum() + loss * self.scale

    job.assert_resumes(tmp_path, [4], kind=Criticized, max_steps=7)


def test_a_module_that_is_made_too_late_to_restore_is_refused(job, run, torch):
    class Late(job.Trainer):
        def training_step(self, *arguments):
            self.average = getattr(self, "average", torch.nn.Linear(1, 1))
            return super().training_step(*arguments)

    job.preempted(run, run, kind=Late, signal_in=1)
    with pytest.raises(ckpt.FailedPreconditionError, match=r"self\.average.*before train"):
        job.trained(run, run, kind=Late)


def test_a_seeded_collator_of_transformers_resumes(job, tmp_path, run, caplog):
    (tmp_path / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n")
    tokenizer = job.transformers.BertTokenizer.from_pretrained(tmp_path)
    texts = [{"input_ids": text["input_ids"].tolist()} for text in job.TEXTS]

    def make(*arguments, **settings):
        masking = job.transformers.DataCollatorForLanguageModeling(
            tokenizer, True, False, 0.9, seed=3
        )
        return job.make(*arguments, data_collator=masking, train_dataset=texts, **settings)

    plain = job.assert_resumes(tmp_path, [1, 7], make=make, save_strategy="epoch")
    (resumed := make(run, run, save_strategy="epoch")).train(run / "ckpt-5")
    job.assert_same_training(resumed, plain)
    assert "not what it was" not in caplog.text


@pytest.mark.parametrize("kind", [random.Random, np.random.default_rng, np.random.RandomState])
def test_a_collators_generator_of_any_kind_and_name_resumes(job, tmp_path, kind):
    class Masking:
        def __call__(self, texts):
            self.rng = getattr(self, "rng", None) or kind(1)
            batch = job.transformers.default_data_collator(texts)
            batch["input_ids"][0, 0] = int(self.rng.random() * 32)
            return batch

    def make(*arguments, **settings):
        return job.make(*arguments, data_collator=Masking(), **settings)

    job.assert_resumes(tmp_path, [1, 5], make=make, max_steps=7)


@pytest.mark.parametrize(
    ("limit", "rule", "first"), [(None, {}, 1), (0, {}, 1), (None, {"max_to_keep": 5}, 3)]
)
def test_all_steps_stay_unless_there_is_a_limit(job, run, limit, rule, first):
    manager = ckpt.CheckpointManager(run, **rule)
    job.trained(run, manager, save_steps=1, max_steps=7, save_total_limit=limit)
    assert manager.steps == list(range(first, 8))


def test_a_best_from_before_the_switch_is_not_done_without(job, tmp_path, run):
    own = tmp_path / "own"
    expected = job.weights(job.trained(own, **BEST))
    with pytest.raises(SystemExit):
        job.make(own, run, signal_in=10, **BEST).train(own / "checkpoint-9")
    shutil.move(own, tmp_path / "away")
    trainer = job.make(own, run, **BEST)
    with pytest.raises(ckpt.FailedPreconditionError, match="checkpoint-6 is missing; put it back"):
        trainer.train()
    assert not trainer.watching.steps
    assert job.trained(own, run, scores=BEST["scores"]).watching.steps == [11, 12]
    shutil.copytree(tmp_path / "away", own, dirs_exist_ok=True)
    assert_same(job.weights(job.trained(own, run, **BEST)), expected)


def test_any_path_of_a_step_is_resumed_from(job, tmp_path, run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = job.trained(run, ckpt.CheckpointManager(run, name="a-b"), **BEST)
    for manager in ckpt.CheckpointManager(run, name="a-b"), tmp_path / "branch":
        (trainer := job.make(run, manager, **BEST)).train("run/a-b-9")
        assert trainer.watching.steps == [10, 11, 12]
        job.assert_same_training(trainer, first)
    assert steps_of("branch") == [12]
    assert_same(job.weights(job.trained(run, "branch", **BEST)), job.weights(first))
    shutil.rmtree(run)
    with pytest.raises(ckpt.FailedPreconditionError, match="a-b-6 is missing"):
        job.trained(run, "branch", **BEST)


def test_a_damaged_best_is_told_of_before_training_with_a_way_out(job, run):
    job.preempted(run, run, signal_in=10, **BEST)
    damage(run, 6)
    trainer = job.make(run, run, **BEST)
    with pytest.raises(ckpt.DataLossError, match=r"best step is damaged.*ckpt fs rm \S*ckpt-6"):
        trainer.train()
    assert not trainer.watching.steps and not command("fs", "rm", run / "ckpt-6")
    assert_same(job.weights(job.trained(run, run, **BEST)), ckpt.load_tree(run / "ckpt-9")["model"])


def test_a_subclass_can_read_the_state_that_it_has_saved(job, run):
    seen = []

    class Reading(job.Trainer):
        def _save_checkpoint(self, *arguments):
            super()._save_checkpoint(*arguments)
            path = Path(run, f"checkpoint-{self.state.global_step}", "trainer_state.json")
            seen.append(json.loads(path.read_text())["best_model_checkpoint"])

    (run / "checkpoint-1").mkdir(parents=True)
    (run / "checkpoint-1" / "trainer_state.json").touch()  # as a kill in the first save leaves it
    job.trained(run, run, kind=Reading, **BEST)
    assert seen == [str(run / f"ckpt-{step}") for step in (3, 6, 6, 6)]
    assert [each.name for each in run.glob("checkpoint-*")] == ["checkpoint-1"]


@pytest.mark.parametrize(
    ("settings", "is_ready"),
    [
        ({}, True),
        ({"save_strategy": "epoch"}, True),
        ({"save_strategy": "no"}, False),
        ({"save_steps": 100}, False),
    ],
    ids=str,
)
def test_memory_is_made_ready_only_for_a_save_in_mid_run(job, run, monkeypatch, settings, is_ready):
    prepared, taken = [], []

    def prepare(self, source, real=Buffer.prepare):
        real(self, source)
        prepared.append(self._memory)

    def take(self, size, real=Buffer.take, **options):
        taken.append(real(self, size, **options))
        return taken[-1]

    def model():
        (model := job.llama()).resize_token_embeddings(8000, mean_resizing=False)
        return model

    monkeypatch.setattr(Buffer, "prepare", prepare)
    monkeypatch.setattr(Buffer, "take", take)
    job.trained(run, run, model=model, max_steps=6, **settings)
    assert len(prepared) == is_ready and all(each is taken[0] for each in prepared)
