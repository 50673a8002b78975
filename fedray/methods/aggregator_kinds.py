"""These are the aggregators that `aggregator.kind` chooses among."""

from fedray.base.parts import Choice
from fedray.methods.aggregators import Aggregator, WeightedMean
from fedray.methods.robust import CentredClipping, FLTrust, GeometricMedian, Krum, Median, Trimmed
from fedray.methods.secure.aggregator import Secure

AGGREGATORS = Choice(
    Aggregator, (WeightedMean, Median, Trimmed, Krum, GeometricMedian, CentredClipping, FLTrust, Secure)
)
