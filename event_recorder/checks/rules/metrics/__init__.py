"""Rules about metrics, and the stoppers that go by them."""
