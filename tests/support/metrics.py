"""Reads a server's metrics as Prometheus does."""

from prometheus_client.parser import text_string_to_metric_families


def metric(client, name, **labels):
    """The sum of the series with those labels, or None if there is none."""
    families = text_string_to_metric_families(client.get("/metrics").text)
    found = [
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]
    return sum(found) if found else None
