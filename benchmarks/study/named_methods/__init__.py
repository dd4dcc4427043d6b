"""Which method should a user pick? Every named method against Adam, on Fashion-MNIST."""
