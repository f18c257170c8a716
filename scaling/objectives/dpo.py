from scaling.objectives.instruct import Instruct


class Dpo(Instruct):
    name: str = "dpo"
