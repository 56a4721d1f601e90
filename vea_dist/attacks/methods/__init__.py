"""The built-in methods, by name."""

from vea_dist.attacks.method import Method
from vea_dist.attacks.methods.adaea import AdaEA
from vea_dist.attacks.methods.ens import Ens
from vea_dist.attacks.methods.noise import Noise
from vea_dist.attacks.methods.pgd import Pgd
from vea_dist.attacks.methods.smer import Smer
from vea_dist.attacks.methods.svre import Svre
from vea_dist.attacks.methods.vea import Vea
from vea_dist.attacks.methods.vea_plus import VeaPlus

METHODS: dict[str, type[Method]] = {
    "vea": Vea,
    "ens": Ens,
    "svre": Svre,
    "adaea": AdaEA,
    "smer": Smer,
    "vea-plus": VeaPlus,
    "noise": Noise,
    "pgd": Pgd,
}
