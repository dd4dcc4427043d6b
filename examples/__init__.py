"""Short scripts. A package, so that the study finds it before any installed one of this name."""
