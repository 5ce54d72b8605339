"""The playground as a Hugging Face Space, for the tasks in `adapters/`."""

import leftmod
from leftmod.interface import serve

store = leftmod.AdapterStore("adapters")
app = leftmod.playground(store.load_all(leftmod.load_generator("portraits")))

if __name__ == "__main__":
    serve(app, 7860, host="0.0.0.0")  # The Space's proxy reaches it from outside the container.
