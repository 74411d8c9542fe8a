"""Training steps across a real link of limited speed, between network namespaces."""
