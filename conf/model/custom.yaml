# A class of your own, with its own defaults. Name it with model.family=module:Class.
family: ???
