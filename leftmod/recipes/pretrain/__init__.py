"""The recipes that train a new GAN base."""
