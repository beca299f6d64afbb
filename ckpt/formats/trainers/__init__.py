"""One model in the files of many ranks, as DeepSpeed, verl and accelerate write it."""

from ckpt.formats.driver import Driver

TRAINERS: tuple[Driver, ...] = ()
