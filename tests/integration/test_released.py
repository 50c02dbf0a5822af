"""A program that follows released docs runs, and its telemetry has the names that they show."""

from tests.support.documented import documented, keys


def exported(job):
    telemetry = job.ranks("released_job.py", launcher=False).wait().telemetry
    found = {f"metric {p.name} by {label}" for p in telemetry.points for label in p.attributes}
    return found.union(*(keys(span.attributes, f"span {span.name}") for span in telemetry.spans))


def test_every_documented_span_attribute_and_metric_is_exported(job):
    promised = documented("span", "metric")
    assert len(promised) > 300
    assert sorted(promised - exported(job)) == []
