"""Which requests run in a step, and on which pages. Plain Python over integers."""
