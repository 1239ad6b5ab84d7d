"""From the protocols, methods, studies and settings that a user names to the runs that they mean."""

from collections.abc import Mapping, Sequence

from harness.errors import HarnessError, unknown
from harness.spec.digest import refuse_shared_neighbours
from harness.spec.methods import find_method
from harness.spec.protocol import Protocol, find_protocols
from harness.spec.run import Request, Run, RunKey, method_keys, resolve
from harness.spec.values import Overrides, parse_settings

MOST_RUNS = 20_000


def requested_runs(
    protocol_texts: Sequence[str],
    methods: Sequence[str],
    studies: Sequence[str],
    settings: Sequence[str],
    scale: str,
    seeds: Sequence[int],
) -> list[Run]:
    """With no `seeds`, each protocol gets its default ones."""
    protocols, sweep = find_protocols(protocol_texts), parse_settings(settings)
    if studies:
        from harness.report.studies import TAKE_ANY_METHOD
        from harness.report.studies import requests as study_requests

        requests = [request for study in studies for request in study_requests(study, protocols)]
        protocols = protocols or find_protocols(dict.fromkeys(request.protocol for request in requests))
        if methods and all(study in TAKE_ANY_METHOD for study in studies):
            requests = [Request(protocol.name, method) for protocol in protocols for method in methods]
        elif methods:
            names = {find_method(method).name for method in methods}
            if not (requests := [request for request in requests if request.method in names]):
                raise HarnessError(f"{', '.join(studies)} has no run of {', '.join(methods)}. Drop --for or --method.")
    elif protocols:
        requests = [Request(protocol.name, method) for protocol in protocols for method in methods or ["mctd"]]
    else:
        raise HarnessError("Say what to run, such as --protocol cifar100_b0s10 or --for table1. See `harness list`.")
    return expand(requests, {protocol.name: protocol for protocol in protocols}, sweep, scale, seeds)


def expand(
    requests: Sequence[Request],
    protocols: Mapping[str, Protocol],
    sweep: Sequence[Overrides],
    scale: str,
    seeds: Sequence[int],
) -> list[Run]:
    """Every stage that `requests` need under each of the `sweep`'s settings. All first seeds come before any second."""
    methods = {request.method: find_method(request.method) for request in requests}
    if len({method.name for method in methods.values()}) != len(set(methods.values())):
        raise HarnessError("Two different method files have the same name. Rename one.")
    known = {
        key for request in requests for key in method_keys(methods[request.method], protocols[request.protocol], scale)
    }
    refuse_shared_neighbours(methods.values())
    if strange := [key for key in sweep[0] if key not in known]:
        raise unknown(f"recipe key for {', '.join(list(methods)[:4])}:", strange[0], known)
    seeds_of = {name: set(seeds or range(protocol.default_seeds)) for name, protocol in protocols.items()}
    if (total := len(sweep) * sum(len(seeds_of[request.protocol]) for request in requests)) > MOST_RUNS:
        raise HarnessError(f"That is {total:,} runs, and one command takes at most {MOST_RUNS:,}.")
    runs: dict[RunKey, Run] = {}
    for seed in sorted(set().union(*seeds_of.values())):
        for request in (request for request in requests if seed in seeds_of[request.protocol]):
            for settings in sweep:
                protocol, method = protocols[request.protocol], methods[request.method]
                for stage in resolve(protocol, method, scale, seed, {**settings, **request.overrides}).lineage():
                    if runs.setdefault(stage.key, stage).order != stage.order:
                        raise HarnessError(f"Two order files are named {stage.recipe['order']}. Rename one.")
    return list(runs.values())
