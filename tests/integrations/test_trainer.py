import inspect
import json
import signal
from pathlib import Path
from types import SimpleNamespace

import pytest
from ckpt_cli.main import main

import ckpt
from tests.support import assert_same

pytestmark = [pytest.mark.heavy, pytest.mark.filterwarnings("ignore:::(torch|peft).*")]

BEST = {"scores": {3: 1, 6: 3, 9: 2}, "load_best_model_at_end": True}
EPOCHS = {"scores": {5: 1}, "eval_strategy": "epoch", "save_strategy": "epoch"}


@pytest.fixture(scope="module")
def job(torch):
    pytest.importorskip("accelerate")
    hub = pytest.importorskip("huggingface_hub.constants")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub, "HF_HUB_OFFLINE", True)  # or bitsandbytes asks the Hub for a kernel
        pytest.importorskip("peft")
        from tests.integrations import trainer_job

        yield trainer_job


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


def steps_of(folder):
    return ckpt.CheckpointManager(folder).steps


def damage(folder, step):
    (shard,) = folder.glob(f"ckpt-{step}.data-*")
    data = bytearray(shard.read_bytes())
    at = data.index(ckpt.load(folder / f"ckpt-{step}")["model/lm_head.weight"].tobytes())
    data[at] ^= 1
    shard.write_bytes(data)


@pytest.mark.parametrize(
    ("stops", "settings"),
    [
        ([1, 2, 4, 5, 6, 12], {}),
        ([2, 3, 4], {"gradient_accumulation_steps": 2, "max_steps": -1}),
        ([4, 5, 10, 12], EPOCHS),
        ([5], EPOCHS | {"lr_scheduler_type": "reduce_lr_on_plateau", "save_strategy": "steps"}),
        ([4, 9], {"dataloader_num_workers": 1}),
        ([4, 9], {"train_sampling_strategy": "group_by_length"}),
        ([4], {"scores": {3: 1}, "eval_on_start": True, "neftune_noise_alpha": 5}),
        ([4, 10], BEST | {"save_total_limit": 1}),
        ([4], BEST | {"save_strategy": "best"}),
        ([2, 4], BEST | {"scores": {2: 1, 4: 3, 6: 2}, "eval_steps": 2, "save_steps": 6}),
        ([7], BEST | {"scores": {4: 1, 6: 3, 8: 2}, "eval_steps": 2, "save_steps": 4}),
    ],
    ids=str,
)
def test_sigterm_saves_a_step_that_resumes_to_a_plain_trainers_bits(
    job, tmp_path, stops, settings, caplog
):
    handler = signal.getsignal(signal.SIGTERM)
    job.assert_resumes(tmp_path, stops, data_collator=job.masking, **settings)
    assert signal.getsignal(signal.SIGTERM) == handler and "not what it was" not in caplog.text


def test_persistent_workers_draw_no_second_seed(job, tmp_path):
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    job.assert_resumes(tmp_path, [4, 10], **workers, **BEST)


@pytest.mark.parametrize("accumulated", [1, 2])
def test_a_stream_resumes_in_any_epoch(job, tmp_path, accumulated):
    data = {"train_dataset": job.Stream(), "data_collator": job.masking}
    job.assert_resumes(tmp_path, [3, 5, 7], gradient_accumulation_steps=accumulated, **data)


def test_a_samplers_and_a_collators_own_generators_resume(job, tmp_path, torch):
    class Masking:
        generator = None

        def __call__(self, texts):
            self.generator = self.generator or torch.Generator().manual_seed(1)
            batch = job.transformers.default_data_collator(texts)
            batch["input_ids"][0, 0] = torch.randint(32, (), generator=self.generator)
            return batch

    class Shuffling(job.Trainer):
        def _get_train_sampler(self, data):
            return torch.utils.data.RandomSampler(data, generator=torch.Generator().manual_seed(2))

    def make(*arguments, **settings):
        return job.make(*arguments, data_collator=Masking(), kind=Shuffling, **settings)

    own = {"accelerator_config": {"use_seedable_sampler": False}, "save_strategy": "epoch"}
    expected = job.weights(job.assert_resumes(tmp_path, [4, 5, 9], make=make, **own))
    resumed = make(tmp_path / "run", tmp_path / "run", **own)
    resumed.train(str(tmp_path / "run" / "ckpt-10"))  # from an epoch's end
    assert_same(job.weights(resumed), expected)


def test_a_model_from_model_init_resumes(job, tmp_path):
    job.assert_resumes(tmp_path, [4], model_init=lambda: job.llama())


def test_a_seq2seq_trainer_resumes(job, tmp_path, monkeypatch):
    library = job.transformers
    monkeypatch.setattr(library, "TrainingArguments", library.Seq2SeqTrainingArguments)
    resumed = job.assert_resumes(tmp_path, [4], kind=library.Seq2SeqTrainer)
    assert type(resumed).__name__ == "Seq2SeqTrainer"


def test_an_epoch_that_a_callback_has_ended_stays_ended(job, tmp_path):
    class Impatient(job.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            control.should_epoch_stop = state.global_step == 3

    job.assert_resumes(tmp_path, [3, 4], callbacks=[Impatient])


def test_the_scaler_resumes(job, tmp_path, torch):
    def make(*arguments, **settings):
        trainer = job.make(*arguments, **settings)
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", growth_interval=5)
        return trainer

    resumed = job.assert_resumes(tmp_path, [4], make=make)
    assert resumed.accelerator.scaler.get_scale() == 2.0**18


@pytest.mark.parametrize(
    ("settings", "steps"),
    [
        ({"save_steps": 5}, [5, 10, 12]),
        ({"save_strategy": "epoch"}, [5, 10, 12]),
        (BEST | {"save_strategy": "best"}, [3, 6]),
        ({"save_strategy": "no"}, []),
    ],
    ids=str,
)
def test_it_saves_where_a_plain_trainer_does(job, tmp_path, run, settings, steps):
    plain, managed = job.trained(tmp_path / "plain", **settings), job.trained(run, run, **settings)
    job.assert_same_training(managed, plain)
    assert steps_of(run) == managed.watching.saves == plain.watching.saves == steps
    assert not list(run.glob("checkpoint-*"))


@pytest.mark.parametrize("settings", [{}, EPOCHS, BEST, {"save_only_model": True}], ids=str)
def test_a_finished_run_trains_no_further(job, run, settings):
    first = job.trained(run, run, **settings)
    expected, again = job.weights(first), job.make(run, run, **settings)
    for trainer in first, again:
        trainer.watching.steps.clear()
        assert trainer.train().global_step == 12 and not trainer.watching.steps
        assert_same(job.weights(trainer), expected)


@pytest.mark.parametrize("strategy", ["steps", "epoch"])
@pytest.mark.parametrize("first", [5, 7])
def test_a_finished_run_can_be_made_longer(job, tmp_path, run, strategy, first):
    settings = {"lr_scheduler_type": "constant", "save_strategy": strategy}
    job.trained(run, run, max_steps=first, **settings)
    longer, plain = job.trained(run, run, **settings), job.trained(tmp_path / "plain", **settings)
    assert longer.watching.steps[0] == first + 1
    assert_same(job.weights(longer), job.weights(plain))


def test_early_stopping_keeps_its_count_and_stays_stopped(job, run):
    def trained(patience, how=job.trained, **settings):
        stopping = job.transformers.EarlyStoppingCallback(patience)
        return how(run, run, callbacks=[stopping], **BEST, max_steps=30, **settings)

    trained(2, job.preempted, signal_in=10)
    assert trained(2).watching.steps == [11, 12]
    assert trained(2).watching.steps == []
    assert trained(3).watching.steps == [13, 14, 15]


def test_a_damaged_step_is_passed_over(job, tmp_path, run):
    job.preempted(run, run, signal_in=7)
    damage(run, 7)
    with pytest.warns(RuntimeWarning, match="step 7 is damaged, so step 6 is used"):
        resumed = job.trained(run, run)
    assert resumed.watching.steps[0] == 7
    job.assert_same_training(resumed, job.trained(tmp_path / "plain"))


def test_the_best_that_is_left_stands_in_for_one_that_is_gone(job, run, caplog):
    """Step 3 gives way to step 6, which is damaged, and scores worse the second time."""
    settings = {"load_best_model_at_end": True, "save_total_limit": 2}
    job.preempted(run, run, signal_in=4, scores={3: 2}, **settings)
    job.preempted(run, run, signal_in=6, scores={6: 3}, **settings)
    damage(run, 6)
    with pytest.warns(RuntimeWarning, match="step 6 is damaged, so step 4 is used"):
        resumed = job.trained(run, run, scores={6: 1}, **settings)
    assert "step 3 is gone" in caplog.text
    assert_same(job.weights(resumed), ckpt.load_tree(run / "ckpt-6")["model"])


def test_other_data_is_told_of(job, run, caplog):
    job.preempted(run, run, signal_in=4)
    job.trained(run, run, train_dataset=job.TEXTS[::-1])
    assert "after batch 4 of its epoch, but that batch is not what it was" in caplog.text


def test_another_batch_size_goes_on_by_the_trainers_own_count(job, run):
    job.preempted(run, run, signal_in=7)
    resumed = job.trained(run, run, per_device_train_batch_size=2)
    assert resumed.watching.steps[0] == 8 and resumed.state.epoch == 1.2


def test_the_manager_takes_on_the_trainers_rules(job, run):
    manager = ckpt.CheckpointManager(run)
    trainer = job.trained(run, manager, **BEST, save_total_limit=1)
    assert manager.steps == [6, 12] and ckpt.CheckpointManager(run).best == 6
    assert manager.metrics(6)["eval_score"] == 3 and "loss" in manager.metrics(6)
    assert trainer.state.best_model_checkpoint == manager.path(6)
    assert trainer.args.save_total_limit == 1


def test_the_trainers_best_stays_though_a_saved_step_scores_higher(job, run):
    """The best of all was evaluated but not saved, so the Trainer still holds to step 4."""
    settings = BEST | {"scores": {4: 1, 6: 3, 8: 2}, "eval_steps": 2, "save_steps": 4}
    trainer = job.trained(run, run, save_total_limit=1, **settings)
    assert steps_of(run) == [4, 8, 12] and trainer.state.best_model_checkpoint.endswith("ckpt-4")


def test_the_managers_own_metric_is_that_of_the_evaluation(job, run):
    manager = ckpt.CheckpointManager(run, 1, keep_best=1, best_metric="score", best_mode="max")
    job.trained(run, manager, scores=BEST["scores"], metric_for_best_model=None, eval_steps=6)
    assert manager.steps == [6, 12]


@pytest.mark.parametrize("rule", [{"max_to_keep": 5}, {"best_metric": "f1"}, {"best_mode": "min"}])
def test_a_contradiction_is_refused(job, run, rule):
    with pytest.raises(ckpt.InvalidArgumentError, match=f"manager's {next(iter(rule))}=.* contra"):
        job.make(run, ckpt.CheckpointManager(run, **rule), **BEST, save_total_limit=2)


def test_staged_and_incremental_steps_on_other_storage(job, tmp_path):
    def manager():
        url, staging = f"memory://{tmp_path.name}", tmp_path / "staging"
        return ckpt.CheckpointManager(url, staging_dir=staging, incremental=True)

    job.preempted(tmp_path, manager(), signal_in=7, **BEST, save_total_limit=1)
    resumed = job.trained(tmp_path, manager(), **BEST, save_total_limit=1)
    assert resumed.watching.steps[0] == 8 and manager().peek().steps == [6, 12]
    job.assert_same_training(resumed, job.trained(tmp_path / "plain", **BEST))


@pytest.mark.parametrize("step", [6, 12])
def test_a_failed_save_ends_the_run(job, run, step, monkeypatch):
    from ckpt.manager.step_commit import Recorder

    def adding(self, number, *arguments, real=Recorder.adding):
        if number == step:
            raise ckpt.UnavailableError("the disk is gone")
        return real(self, number, *arguments)

    monkeypatch.setattr(Recorder, "adding", adding)
    with pytest.raises(ckpt.UnavailableError, match="the disk is gone"):
        job.trained(run, run)
    assert steps_of(run)[-1] == step - 3


def test_only_a_whole_step_is_resumed(job, run):
    job.preempted(run, run, signal_in=6, save_only_model=True)
    assert not any(key.startswith("optimizer") for key in ckpt.load(run / "ckpt-3"))
    trainer = job.make(run, run, save_only_model=True)
    with pytest.raises(ckpt.FailedPreconditionError, match="saved with save_only_model"):
        trainer.train(str(run / "ckpt-3"))
    trainer.train()
    assert trainer.watching.steps[0] == 7


def test_sigterm_reaches_the_programs_handler_after_the_save(job, run):
    seen = []
    before = signal.signal(signal.SIGTERM, lambda *_: seen.append(steps_of(run)))
    try:
        job.preempted(run, run, signal_in=4)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert len(seen) == 1 and seen[0][-1] == 4


@pytest.mark.parametrize("asked", [True, "checkpoint-9"])
def test_switching_from_the_trainers_own_checkpoints(job, tmp_path, run, asked):
    class Crashing(job.TrainerCallback):
        def on_step_end(self, args, state, control, **_):
            assert state.global_step < 10

    settings = BEST | {"save_total_limit": 1}
    with pytest.raises(AssertionError):
        job.trained(run, callbacks=[Crashing], **settings)
    trainer = job.make(run, run, **settings)
    with pytest.raises(ckpt.FailedPreconditionError, match=r"checkpoint-9; pass resume_from"):
        trainer.train()
    trainer.train(resume_from_checkpoint=asked is True or run / asked)
    assert trainer.watching.steps == [10, 11, 12] and steps_of(run) == [12]
    expected = job.weights(job.trained(tmp_path / "plain", **settings))
    assert_same(job.weights(trainer), expected)  # the best is one of the Trainer's own
    assert_same(job.weights(job.trained(run, run, **settings)), expected)


def test_steps_are_not_mixed_with_another_runs(job, run, tmp_path):
    with pytest.raises(ckpt.FailedPreconditionError, match="True, but neither"):
        job.make(run, run).train(True)
    (run / "checkpoint-1").mkdir()  # as a kill in the first save leaves it
    job.preempted(run, run, signal_in=1)
    with pytest.raises(ckpt.FailedPreconditionError, match="give the new run a new folder"):
        job.make(run, run).train(resume_from_checkpoint=False)
    ckpt.CheckpointManager(tmp_path / "other").save(3, {"w": 1.0})
    with pytest.raises(ckpt.FailedPreconditionError, match="not a Trainer's step"):
        job.trained(run, tmp_path / "other")


def counting(job, writer, reader):
    """A subclass with state of its own, which it keeps in a file."""

    class Counting(job.Trainer):
        count = 0

        def training_step(self, *arguments):
            self.count += 1
            return super().training_step(*arguments)

        def _save_checkpoint(self, model, trial):
            if writer == "Trainer._save_checkpoint":
                job.Trainer._save_checkpoint(self, model, trial)
            else:
                super()._save_checkpoint(model, trial)
            if writer.endswith("_save_checkpoint"):
                self.write(f"{self.args.output_dir}/checkpoint-{self.state.global_step}")

        def write(self, folder):
            Path(folder, "own").mkdir(exist_ok=True)
            Path(folder, "own", "count").write_text(str(self.count))

        def read(self, folder):
            self.count = int(Path(folder, "own", "count").read_text()) if folder else 0

    class Writing(Counting):
        def _save(self, output_dir=None, state_dict=None):
            super()._save(output_dir, state_dict)
            self.write(output_dir)

    class Reading(Writing if writer == "_save" else Counting):
        if reader == "train":

            def train(self, resume_from_checkpoint=None):
                self.read(resume_from_checkpoint)
                return super().train(resume_from_checkpoint)

        elif reader == "_load_from_checkpoint":

            def _load_from_checkpoint(self, folder, model=None):
                super()._load_from_checkpoint(folder, model)
                self.read(folder)

        else:

            def _load_from_checkpoint(self, folder, model=None):
                ckpt.restore(f"{folder}/model.safetensors", self.model)
                self.read(folder)

    return Reading


@pytest.mark.parametrize(
    ("writer", "reader"),
    [
        ("_save_checkpoint", "train"),
        ("Trainer._save_checkpoint", "_load_from_checkpoint"),
        ("_save", "_load_from_checkpoint"),
        ("_save", "its own way"),
    ],
)
def test_the_files_of_a_subclass_are_carried(job, tmp_path, run, writer, reader):
    resumed = job.assert_resumes(tmp_path, [7], kind=counting(job, writer, reader), **BEST)
    assert resumed.count == 12 and not list(run.glob("checkpoint-*"))
    files = ckpt.load_tree(run)["trainer"]["files"]
    assert ("model.safetensors" in files) == (reader == "its own way")
    assert "optimizer.pt" not in files


def test_a_subclass_with_its_own_train_and_optimizer(job, tmp_path, torch):
    class Own(job.Trainer):
        def train(self):
            return job.Trainer.train(self)

        def create_optimizer(self):
            self.weight = torch.nn.Parameter(torch.ones(()))
            self.optimizer = torch.optim.SGD([*self.model.parameters(), self.weight], 0.01, 0.9)

        def compute_loss(self, *arguments, **settings):
            self.weight.grad = None
            return super().compute_loss(*arguments, **settings) * self.weight

    job.assert_resumes(tmp_path, [4], kind=Own)


def test_a_train_that_takes_no_checkpoint_switches_too(job, run):
    class Own(job.Trainer):
        def train(self):
            return super().train()

    plain, trainer = job.trained(run), job.make(run, run, kind=Own)
    trainer.train(resume_from_checkpoint=run / "checkpoint-9")
    assert trainer.watching.steps == [10, 11, 12]
    assert_same(job.weights(trainer), job.weights(plain))


def test_callbacks_can_write_beside_a_step(job, run):
    class Writing(job.TrainerCallback):
        def on_save(self, args, state, control, **_):
            Path(args.output_dir, f"checkpoint-{state.global_step}", "sample.txt").touch()

    job.preempted(run, run, callbacks=[Writing], signal_in=4)
    job.trained(run, run, callbacks=[Writing], **BEST, save_total_limit=1)
    assert len(list(run.glob("checkpoint-*/sample.txt"))) == 5


def test_a_long_log_is_one_value(job, run):
    class Chatty(job.TrainerCallback):
        def on_train_begin(self, args, state, control, **_):
            state.log_history += [{"step": 0, "loss": 0.5}] * 5000

    job.preempted(run, run, callbacks=[Chatty], signal_in=1)
    assert len(step := ckpt.load(run)) < 200
    assert len(json.loads(step["trainer/files/trainer_state.json"].item())["log_history"]) == 5000


def test_a_peft_step_holds_what_trains(job, tmp_path, run):
    def model():
        config = job.peft.LoraConfig(r=2, target_modules=["first"])
        return job.peft.get_peft_model(job.Normed(), config)

    job.assert_resumes(tmp_path, [4], model=model, remove_unused_columns=False)
    names = {key.removeprefix("base_model.model.") for key in ckpt.load_tree(run)["model"]}
    assert names == {
        *(f"first.lora_{side}.default.weight" for side in "AB"),
        *(f"norm.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")),
    }


def test_a_frozen_weight_that_changes_is_saved(job, tmp_path):
    class Merging(job.TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            if state.global_step == 2:
                model.get_input_embeddings().weight.data *= 2

    job.assert_resumes(tmp_path, [4, 7], model=job.lora, callbacks=[Merging], **BEST)


@pytest.mark.parametrize("other", [{"seed": 1}, {"nudged": True}], ids=str)
def test_another_base_model_is_refused(job, run, other):
    job.preempted(run, run, model=job.lora, signal_in=1)
    trainer = job.make(run, run, model=lambda: job.lora(**other))
    before = {name: each.copy() for name, each in job.weights(trainer).items()}
    with pytest.raises(ckpt.FailedPreconditionError, match=r"another base model.*embed_tokens"):
        trainer.train()
    assert_same(job.weights(trainer), before)


@pytest.mark.parametrize("model", ["llama", "lora"])
def test_a_step_converts_to_a_release(job, tmp_path, run, model):
    getattr(job, model)().save_pretrained(like := tmp_path / "like")
    job.trained(run, run, model=getattr(job, model)).save_model(tmp_path / "expected")
    arguments = ["convert", run, f"{tmp_path}/release/", "--subtree", "model", "--like", like]
    try:
        main(list(map(str, arguments)))
    except SystemExit as stop:
        assert not stop.code
    assert_same(ckpt.load(tmp_path / "release"), ckpt.load(tmp_path / "expected"))


@pytest.mark.parametrize(
    ("name", "owner", "changes"),
    [
        ("DeepSpeed", "trainer", {"is_deepspeed_enabled": True}),
        ("XLA", "trainer", {"is_fsdp_xla_enabled": True}),
        ("sharded as it loaded", "trainer", {"is_distributed_loading_by_transformers": True}),
        ("FSDP1", "state", {"fsdp_plugin": SimpleNamespace(fsdp_version=1)}),
        (
            "tensor parallelism",
            "state",
            {"parallelism_config": SimpleNamespace(tp_enabled=1, cp_enabled=1)},
        ),
        *(
            ("context or sequence", "state", {"parallelism_config": SimpleNamespace(**mesh)})
            for mesh in (
                {"tp_enabled": 0, "cp_enabled": 1},
                {"tp_enabled": 0, "cp_enabled": 0, "sp_enabled": 1},
            )
        ),
        ("Megatron-LM", "state", {"distributed_type": "MEGATRON_LM"}),
        ("SageMaker", "settings", {"is_sagemaker_mp_enabled": lambda: True}),
        ("SageMaker", "settings", {"is_sagemaker_dp_enabled": lambda: True}),
        ("layerwise", "args", {"optim": "galore_adamw_layerwise"}),
        ("save_on_each_node", "args", {"save_on_each_node": True}),
        ("push_to_hub", "args", {"push_to_hub": True}),
    ],
)
def test_other_setups_are_refused(job, run, monkeypatch, name, owner, changes):
    trainer = job.make(run)
    owners = {"trainer": trainer, "args": trainer.args, "state": trainer.accelerator.state}
    owners["settings"] = ckpt.integrations.transformers.settings
    with monkeypatch.context() as patch:
        patch.setattr(trainer, "is_fsdp_enabled", name == "FSDP1")
        for attribute, value in changes.items():
            patch.setitem(vars(owners[owner]), attribute, value)
        with pytest.raises(ckpt.UnimplementedError, match=name):
            job.use_manager(trainer, run)


def test_searches_uploads_and_other_loops_are_refused_before_a_step(job, run):
    class MLflowCallback(job.TrainerCallback):
        _log_artifacts = True

    class Looping(job.Trainer):
        def train(self):
            self.callback_handler.on_train_begin(self.args, self.state, self.control)

    with pytest.raises(ckpt.UnimplementedError, match="hyperparameter search"):
        job.make(run, run).hyperparameter_search()
    with pytest.raises(ckpt.UnimplementedError, match="MLflowCallback that uploads"):
        job.trained(run, run, callbacks=[MLflowCallback])
    with pytest.raises(ckpt.UnimplementedError, match="Looping, which has a training loop"):
        job.trained(run, run, kind=Looping)
    assert not steps_of(run)


#: Each method that ckpt wraps or leaves out, with its parameters and those of them that it calls.
METHODS = {
    "train": ("resume_from_checkpoint trial ignore_keys_for_eval", "_inner_training_loop"),
    "hyperparameter_search": (
        "hp_space compute_objective n_trials direction backend hp_name kwargs",
        "",
    ),
    "get_resumed_dataloader": ("dataloader num_batches", ""),
    "_inner_training_loop": (
        "batch_size args resume_from_checkpoint trial ignore_keys_for_eval",
        "_init_training_state _run_epoch _finalize_training _tr_loss _total_loss_scalar "
        "_globalstep_last_logged",
    ),
    "_init_training_state": (
        "max_steps num_update_steps_per_epoch num_train_epochs resume_from_checkpoint trial",
        "",
    ),
    "_run_epoch": (
        "model epoch train_dataloader steps_in_epoch num_update_steps_per_epoch trial "
        "ignore_keys_for_eval start_time resume_from_checkpoint epochs_trained "
        "steps_trained_in_current_epoch",
        "get_resumed_dataloader _maybe_log_save_evaluate",
    ),
    "_maybe_log_save_evaluate": (
        "tr_loss grad_norm model trial epoch ignore_keys_for_eval start_time learning_rate",
        "_save_checkpoint",
    ),
    "_finalize_training": ("trial num_train_samples start_time", "_load_best_model"),
    "_save_checkpoint": ("model trial", ""),
    "save_model": ("output_dir _internal_call", "_save"),
    "_save": ("output_dir state_dict", ""),
    "_save_optimizer_and_scheduler": ("output_dir", ""),
    "_save_scaler": ("output_dir", ""),
    "_save_rng_state": ("output_dir", ""),
    "_load_from_checkpoint": ("resume_from_checkpoint model", ""),
    "_load_optimizer_and_scheduler": ("checkpoint", ""),
    "_load_scaler": ("checkpoint", ""),
    "_load_rng_state": ("checkpoint", ""),
    "_load_best_model": ("", ""),
}


def test_the_private_names_of_transformers_are_as_they_were(job):
    from transformers.integrations import integration_utils

    from ckpt.integrations.transformers import internals

    files = {*internals.MODEL_WRITERS, *internals.MODEL_READERS}
    files |= {*internals.READER_OF, *internals.READER_OF.values()}
    assert METHODS.keys() == {*internals.WRAPPED, *files}
    for name, (parameters, used) in METHODS.items():
        method = getattr(job.Trainer, name)
        assert list(inspect.signature(method).parameters)[1:] == parameters.split(), name
        assert set(used.split()) <= set(method.__code__.co_names), name
    writers = {name for name in job.Trainer._save_checkpoint.__code__.co_names if "_save_" in name}
    assert writers == internals.READER_OF.keys()  # a new kind of file would be lost
    assert "_eval_dataloaders" in job.Trainer.get_eval_dataloader.__code__.co_names
    for name, (setting, _) in internals.UPLOADERS.items():
        assert setting in getattr(integration_utils, name).on_save.__code__.co_names, name


def test_a_version_without_one_of_them_is_refused(job, run, monkeypatch):
    monkeypatch.delattr(job.Trainer, "_run_epoch")
    with pytest.raises(ckpt.UnimplementedError, match="Trainer has no _run_epoch"):
        job.make(run, run)
