"""Helps to test plans. Speed is no subject for tests, so times follow from the variants."""

from tilewright.bench.measures import errors_on
from tilewright.tuner.precision import survey, timing

# What each variant takes of a layer's time, on an imagined machine.
COSTS = {"float32": 1, "float16_weights": 0.8, "int16": 0.6, "int8": 0.4, "int4_weights": 0.2}


def imagine_times(monkeypatch, costs=COSTS):
    """Offer only these variants. Return a list that gets the variants of each timed build.

    With no `costs`, the target's own variants are offered, and cost by their bits.
    """
    timed, offered = [], list(costs or ())[1:]
    costs = costs or {"float32": 1} | {v.name: v.bits / 32 for v in survey.VARIANTS.values()}

    def time(_, build, knobs, model):
        variants, count = build.precision.variants, len(build.layers)
        timed.append(sorted(variants.values()))
        layers = {x: costs[variants.get(x, "float32")] / count for x in build.layers}
        return timing.Times(sum(layers.values()) or 1, layers, count / 1e3 or 1)

    def promising(layer, _):
        return [name for name in offered if survey.VARIANTS[name].suits(layer)]

    monkeypatch.setattr(timing.Timer, "time", time)
    if offered:
        monkeypatch.setattr(survey, "promising", promising)
    return timed


def l2_error(model, samples, numbers=None):
    return errors_on(model, samples, ["l2"], numbers=numbers)["l2"]
