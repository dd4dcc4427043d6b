"""Attribution against retraining, beside kronfluence."""
