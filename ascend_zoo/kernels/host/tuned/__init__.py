"""Quicker ways to the twins' values on a CPU. The twins' own formulas remain the statement of each operator.

A function here takes its operator's arguments, after the check, and returns the finished results. For a form
that it does not speed up it returns NotImplemented, which leaves the call to the formula. Like the formula,
it works in float32, rounds once, and holds values to their limits.

A decode step is bound by the number of torch calls, so these make few, and prefer those with no conversion.
"""
