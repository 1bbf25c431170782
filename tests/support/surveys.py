"""The probes alone, for looking at one channel's extractor."""

from contextlib import contextmanager

from holdback.auditing.server.session import Server, checked_address, connect
from holdback.auditing.server.survey import Survey
from holdback.auditing.server.vocabulary import Vocabulary
from holdback.core.option_groups import ServerOptions
from holdback.core.progress import SILENT
from holdback.trace.match.texts import open_generator


@contextmanager
def surveyed(url, tokens=(), route="/v1/completions"):
    settings = ServerOptions(route=(route,), rate=1e6, budget=10**6)
    with connect(checked_address(url, settings), settings) as client:
        survey = Survey(Server(client, Vocabulary(tokens), seed=0))
        survey.run(settings, SILENT)
        yield survey


@contextmanager
def generating(url, *routes, **options):
    settings = ServerOptions(route=routes, rate=1e6, budget=10**6)
    with connect(checked_address(url, settings), settings) as client:
        yield open_generator(Server(client, Vocabulary(), seed=0), settings, **options)


def open_channels(result, route=None):
    return {channel.name for channel in result.channels if channel.open and route in (None, channel.route)}


def findings(result):
    """By channel, the cheapest of each."""
    return {finding.channel: finding for finding in reversed(result.server_findings.findings)}


def said(result):
    return " ".join(result.server_findings.reasons)


def verdict_there(result):
    """On the routes that --route named. The audit itself withholds "holds" for the others."""
    only = [reason.split()[0] for reason in result.server_findings.reasons] == ["--route"]
    return "holds" if only and result.verdict == "inconclusive" else result.verdict
