"""The paper's method. Equation numbers are the paper's."""
