from scaling.objectives.instruct import Instruct


class Reward(Instruct):
    name: str = "reward"
