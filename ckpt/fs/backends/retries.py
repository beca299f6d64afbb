"""Making a request again after a failure that may pass, and how long to wait before that."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import tenacity
from tenacity.wait import wait_base

from ckpt.fs.translate_errors import status_of

T = TypeVar("T")

ATTEMPTS = 10
ATTEMPTS_HELP = "How often a request is made before its failure is raised"

_PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
_LONGEST_WAIT = 330  # the Hugging Face Hub counts requests over five minutes
_NOTEWORTHY_WAIT = 5
# Random, so that the threads which were refused together do not come back together.
_backoff = tenacity.wait_random_exponential(multiplier=0.05, max=15)
_s3fs_backoff = tenacity.wait_exponential(multiplier=0.1, exp_base=1.7, max=15)


def has_passing_status(error: BaseException) -> bool:
    return status_of(error) in _PASSING_STATUSES


def retried(request: Callable[[], T], may_pass: Callable[[Any], bool], attempts: int) -> T:
    return tenacity.Retrying(**_policy(may_pass, attempts, _backoff))(request)


async def retried_like_s3fs(
    request: Callable[[], Awaitable[T]], may_pass: Callable[[Any], bool], attempts: int
) -> T:
    result: T = await tenacity.AsyncRetrying(**_policy(may_pass, attempts, _s3fs_backoff))(request)
    return result


def _policy(may_pass: Callable[[Any], bool], attempts: int, backoff: wait_base) -> dict[str, Any]:
    def is_worth_it(error: BaseException) -> bool:
        return isinstance(error, Exception) and may_pass(error) and _asked(error) <= _LONGEST_WAIT

    return {
        "retry": tenacity.retry_if_exception(is_worth_it),
        "stop": tenacity.stop_after_attempt(attempts),
        "wait": lambda state: _asked(state.outcome.exception()) + backoff(state),
        "before_sleep": _tell_of_long_wait,
        "reraise": True,
    }


def _tell_of_long_wait(state: tenacity.RetryCallState) -> None:
    if state.upcoming_sleep > _NOTEWORTHY_WAIT:
        message = "the server is busy or out of reach; trying again in %.0f s"
        logging.getLogger("ckpt").info(message, state.upcoming_sleep)


def _asked(error: BaseException) -> float:
    """The seconds that the server asked to wait, in the answer behind `error`."""
    headers: Mapping[str, str] = getattr(getattr(error, "response", error), "headers", None) or {}
    after = headers.get("Retry-After", "").strip()
    if after.isdecimal():
        return int(after)
    with suppress(ValueError):
        return max(parsedate_to_datetime(after).timestamp() - time.time(), 0)
    # `RateLimit: "api";r=0;t=55` means that no request remains for 55 seconds.
    spent = re.search(r"\br=0\s*;\s*t=(\d+)", headers.get("RateLimit", ""))
    return int(spent[1]) if spent else 0
