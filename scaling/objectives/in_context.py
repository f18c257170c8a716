from scaling.objectives.instruct import Instruct


class InContext(Instruct):
    name: str = "in_context"
