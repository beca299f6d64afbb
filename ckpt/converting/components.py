"""A release into a folder of several components, of which a step may hold any."""

from __future__ import annotations

from collections import Counter
from collections.abc import Container

from ckpt.converting.release import FROZEN_BASE, UNUSED, UNUSED_COPY, Fitted, fit_to, matches
from ckpt.core.composite import Composite, Home
from ckpt.core.keys import some
from ckpt.core.source import Source
from ckpt.errors import FailedPreconditionError
from ckpt.formats.finding.joined import Joined
from ckpt.formats.finding.parts import Part
from ckpt.formats.model_folders.hugging_face import HuggingFaceFolder

#: A `Trainer`'s step has these in place of its base, so any weight that it has is needed.
BASE_DIGESTS = "trainer/base"


def released(step: Source, template: Joined, keep_dtypes: Container[str]) -> Fitted:
    """The step's weights under the keys of `template`. The components that it lacks get none."""
    model, sources = HuggingFaceFolder(template.parts), template.sources
    configs = {part: model.config_of(part) for part in sources}
    shares = {
        part: matches(step, like, configs[part], _label(part)) / max(1, len(like.infos()))
        for part, like in (sources.items() if len(sources) > 1 else ())
    }
    # With no likely component, the error is that of the likeliest.
    held = [part for part in shares if shares[part] > 0.5]
    fits = {
        part: fit_to(
            step,
            sources[part],
            configs[part],
            keep_dtypes=keep_dtypes,
            partial=bool(held),
            component=_label(part),
        )
        for part in held or [max(sources, key=lambda part: shares.get(part, 0))]
    }
    fits = _without_look_alikes(step, fits)
    origins, homes, dropped = dict[str, str](), dict[str, Home](), dict[str, str]()
    for part, fit in fits.items():
        start = template.start_of(part)
        origins.update({start + key: origin for key, origin in fit.origins.items()})
        homes.update({start + key: (fit.source, key) for key in fit.source.infos()})
        dropped = fit.dropped | {key: why for key, why in dropped.items() if why != UNUSED}
    taken = set(origins.values())
    dropped = {key: why for key, why in dropped.items() if key not in taken}
    if unused := [key for key, why in dropped.items() if why == UNUSED]:
        raise FailedPreconditionError(
            f"no component of {template.parts.folder} has a place for {some(unused)} of "
            f"{step.name}; leave out what is no part of the model with exclude= (--exclude)"
        )
    views = [fit.source for fit in fits.values()]
    return Fitted(Composite(views[0].about, views, homes), origins, dropped)


def refuse_trained_base(stored: Source, step: Source, fitted: Fitted) -> None:
    """An optimizer's moments show which shapes were trained, and an adapter must have them all."""
    if not (base := [key for key, why in fitted.dropped.items() if why == FROZEN_BASE]):
        return
    if BASE_DIGESTS in stored.infos():
        lost = [key for key in base if UNUSED_COPY not in key]
    else:
        trained = {info.shape for key, info in stored.infos().items() if key.endswith("exp_avg")}
        trained -= {info.shape for info in fitted.source.infos().values()}
        lost = [key for key in base if step.infos()[key].shape in trained]
    if lost:
        raise FailedPreconditionError(
            f"{stored.name} has trained weights of the base model too, among {some(lost, 3)}, and "
            "the adapter has no place for them; give a folder with them in modules_to_save, or "
            "leave them out with exclude= (--exclude)"
        )


def _label(part: Part) -> str:
    """What a live model calls a component. sentence-transformers numbers its modules."""
    number = part.name.partition("_")[0]
    return number if number.isdigit() else part.name if part.subfolder else "0"


def _without_look_alikes(step: Source, fits: dict[Part, Fitted]) -> dict[Part, Fitted]:
    """Components of one architecture all fit the same tensors, so only their keys can tell."""
    takers = Counter(key for fit in fits.values() for key in set(fit.origins.values()))
    rivals = [
        part for part, fit in fits.items() if all(takers[key] > 1 for key in fit.origins.values())
    ]
    named = [
        part
        for part in rivals
        if f".{_label(part)}." in "." + next(iter(fits[part].origins.values())).replace("/", ".")
    ]
    if rivals and not named:
        raise FailedPreconditionError(
            f"{step.name} fits the components {some(part.name for part in rivals)} alike; say "
            f"which it is, as --rename '^={_label(rivals[0])}.' does"
        )
    return {part: fit for part, fit in fits.items() if part in named or part not in rivals}
