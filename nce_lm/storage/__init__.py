"""How models of every kind are kept on disk.

A model is stored in one of two ways: as the run folder that training leaves (`run_folder`), or as
one exported file (`exported`). Both are read through `StoredModel` (`stored_model`), so start
there. `finding` opens whichever a user has named, `run_writer` writes a run folder, and
`migrations` is the only module here that knows the formats of earlier releases.
"""
