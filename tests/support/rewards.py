"""A reward of one's own."""


def mean_code_point(hypothesis, reference):
    """Tells apart the samples of a random model, whose error rates are all the same."""
    return sum(min(ord(each), 128) for each in hypothesis) / (100 * max(len(hypothesis), 1))
