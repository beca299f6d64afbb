import pytest

from ckpt.edits.names.optimizer_keys import moving_averages, optimizer_state
from tests.edits.helpers import GRAPH, VALUE

WEIGHTS = [
    *("w", "dense/kernel", "global_step", "w/ExponentialMovingAverage", "net/w" + VALUE, GRAPH),
    *("adam", "Adam", "people/Adam", "w/adam", "adam/kernel", "Adam/kernel", "time_slot_v"),
    *("bn/momentum", "training/kernel", "query_optimizer/kernel", "optimizer", "learning_rate"),
    "save_counter" + VALUE,
    "optimizer/_trainable_variables/0" + VALUE,
    "net/w/.OPTIMIZER_SLOT/optimizer/average" + VALUE,
]
SLOTS = "Adam Adam_1 adam_m adam_v adafactor_vr Ftrl Ftrl_1 Momentum RMSProp RMSProp_1 Adagrad"


@pytest.mark.parametrize(
    "state",
    [
        [f"dense/kernel/{slot}" for slot in SLOTS.split()],
        ["w_slot_v", "w_slot_vr", "beta1_power", "train/beta2_power_1"],
        ["OptimizeLoss/dense/kernel/Adam"],
        ["training/Adagrad/dense/kernel/accumulator", "training/Adagrad/iter"],
        ["Adam/iter", "Adam/dense/kernel/m"],
        ["net/w/.OPTIMIZER_SLOT/opt/m" + VALUE, "opt/beta_1" + VALUE],
        ["optimizer/_variables/3" + VALUE, "model/optimizer/iter" + VALUE],
        [f"d_opt/{name}{VALUE}" for name in ("_iterations", "_learning_rate", "_variables/3")],
        ["optimizer/vars/0", "optimizer_weights/Adam/dense/kernel/m:0"],
        ["optimizer_state_dict/state/0/step", "opt.state.0.exp_avg", "opt_state/0/mu/w"],
    ],
)
def test_optimizer_state_is_told_from_weights(state):
    assert optimizer_state([*WEIGHTS, *state]) == set(state)


def test_moving_averages():
    assert moving_averages(WEIGHTS) == {
        "w/ExponentialMovingAverage": "w",
        "net/w/.OPTIMIZER_SLOT/optimizer/average" + VALUE: "net/w" + VALUE,
    }
