"""MCTD's gate on a trained DER: it learns from DER's logits, and weighs them by task."""

from harness.mctd.gate import Gate


class DerGate(Gate):
    parent = "der"
