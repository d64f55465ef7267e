"""`splat` on three photos. It says in how many places of the device's memory it has met them."""

from dataclasses import dataclass, replace

from accel_train.recipes import splat

MET = []


@dataclass
class FewPhotos(splat.Splat):
    def build_data(self):
        data = super().build_data()
        return replace(data, train=data.train[:3])

    def augment_batch(self, batch, progress):
        MET.extend(batch)
        places = {photo.view.rgba.data_ptr() for photo in MET if photo.view.rgba.is_cuda}
        print(f"step {progress.step}: {len({photo.number for photo in MET})} photos in {len(places)} places")
        return batch
