"""`/v1/responses`, as a translation to and from chat."""

from logitd._serving.responses.call import ResponseCall

__all__ = ["ResponseCall"]
