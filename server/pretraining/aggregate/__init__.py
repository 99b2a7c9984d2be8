"""The dataset, augmentation and training of the aggregate classifier."""
