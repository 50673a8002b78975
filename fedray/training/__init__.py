"""Examples pass through a model here: the `Trainer` base class, the plain trainer, and passes that only measure."""
