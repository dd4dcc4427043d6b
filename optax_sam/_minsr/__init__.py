"""minSR and Gauss-Newton: a damped least-squares step."""
