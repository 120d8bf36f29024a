"""A task's rows as batches: samples, augmentation, and keeping scored rows out of training."""
