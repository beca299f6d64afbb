"""The kill suite, for a step that is staged and for one that replaces a save in flight."""

import threading
from dataclasses import dataclass

import pytest

import ckpt
from tests.robustness import test_crashes
from tests.robustness.power import Recording
from tests.robustness.scenarios import NEW, ManagerStep, tensors, version_of
from tests.robustness.test_crashes import check_disk, check_server

STALE = 9


class StagedStep(ManagerStep):
    """The staging folder lies inside the run's, so that one recording has both."""

    def run(self, place, version=NEW):
        with self.restarted(place) as manager:
            manager.save(version, tensors(version), metrics={"loss": version})

    def restarted(self, place):
        return ckpt.CheckpointManager(place.url, 2, staging_dir=place / "staging")

    def read(self, place):
        """A restart resumes from a step, and then has that one in the folder."""
        with self.restarted(place) as manager:
            step, tree = manager.load_tree()
        assert version_of(tree) == step == super().read(place)
        return step


@dataclass(frozen=True)
class ReplacingStep(ManagerStep):
    """A stale save, of values that no step may ever show, has begun to write."""

    stale_step: int = STALE

    def run(self, place, version=NEW):
        if version != NEW:
            return super().run(place, version)
        reached, replaced = threading.Event(), threading.Event()

        def hold(done, total):
            if done:
                reached.set()
                assert replaced.wait(30)

        with self.manager(place) as manager:
            manager.save_async(self.stale_step, tensors(STALE), metrics={"loss": 0}, progress=hold)
            assert reached.wait(30)
            manager.save_async(NEW, tensors(NEW), metrics={"loss": NEW}, if_busy="replace")
            replaced.set()
        return None


REPLACING = [
    pytest.param(ReplacingStep(), id="replacing-another-step"),
    pytest.param(ReplacingStep(stale_step=NEW), id="replacing-the-same", marks=pytest.mark.long),
]
ALL = [pytest.param(StagedStep(), id="staged"), *REPLACING]


@pytest.mark.heavy
@pytest.mark.parametrize("scenario", ALL)
def test_kill_or_power_cut_on_a_disk(scenario, disk, tally, long_mode):
    check_disk(scenario, disk, tally, long_mode)


def test_a_step_is_safe_from_a_power_cut_before_its_upload_begins(disk):
    scenario, staged = StagedStep(), []
    scenario.prepare(disk)
    with Recording(disk) as recording:

        def around(step):
            if threading.current_thread() is not threading.main_thread() and not staged:
                staged.extend(recording.cuts_now())
            return recording(step)

        with disk.intercepted(around):
            scenario.run(disk)
    assert staged
    for state in staged:
        disk.plant(dict(state))
        assert f"ckpt-{NEW}.index" not in disk.files()
        assert scenario.read(disk) == NEW


@pytest.mark.long
@pytest.mark.heavy
@pytest.mark.parametrize("scenario", REPLACING)
def test_kill_on_s3(scenario, bucket, tally, long_mode):
    check_server(scenario, bucket, tally, long_mode)


@pytest.mark.long
@pytest.mark.parametrize("scenario", ALL)
def test_sigkill_at_every_step(scenario, disk, processes, tally):
    test_crashes.test_sigkill_at_every_step(scenario, disk, processes, tally)
