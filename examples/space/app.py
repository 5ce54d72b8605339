"""The playground as a Hugging Face Space, for the tasks in `adapters/`."""

import leftmod
from leftmod.interface import serve

BASE = "portraits"
store = leftmod.AdapterStore("adapters")
app = leftmod.playground(store.load_all(leftmod.load_generator(BASE), store.tasks(BASE)))

if __name__ == "__main__":
    serve(app, 7860, host="0.0.0.0")  # The Space's proxy reaches it from outside the container.
