from scaling.objectives.instruct import Instruct


class Ppo(Instruct):
    name: str = "ppo"
