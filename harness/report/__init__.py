"""Tables, figures and verdicts: pure functions of the store."""
