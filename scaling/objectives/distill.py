from scaling.objectives.instruct import Instruct


class Distill(Instruct):
    name: str = "distill"
