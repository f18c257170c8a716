from scaling.objectives.instruct import Instruct


class BestOfN(Instruct):
    name: str = "best_of_n"
