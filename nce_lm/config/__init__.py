"""The settings: what they are, how they are checked, and how they are read from a file.

Every setting has a key such as "model.dim". Options, `--set`, YAML files and Python's `settings=`
all become a dictionary from keys to values, which is checked and applied to a frozen `Config`.
Start with `schema.py`.

    schema.py            every setting, with its type, its range and its default
    values.py            the checks on single values that the schema refers to
    keys.py              reads and changes a `Config` by key, parsing text into each key's type
    kinds.py             which settings each kind of model has
    contradictions.py    refuses settings that make no sense together
    loading.py           reads and writes YAML, and finds the presets
    descriptions.py      sums up a model's settings in a line, for the log and for `info`
    sampling.py          the options of `generate`, which are not stored with a model
"""
