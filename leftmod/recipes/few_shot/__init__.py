"""The recipes that teach a GAN a new domain from a few pictures."""
