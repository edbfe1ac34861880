"""What runs the models: the queue, the scheduler and the engine."""
