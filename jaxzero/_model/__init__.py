"""What runs inside a model: gathering stage-3 parameters, and checking how they are used."""
