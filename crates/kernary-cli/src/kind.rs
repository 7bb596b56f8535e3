//! Wherever a device is named, one that is not hardware says so.

use kernary::Device;
use kernary::backend::DeviceKind;

/// For JSON.
pub fn name(device: &Device) -> &'static str {
    match device.info().kind {
        DeviceKind::Hardware => "hardware",
        DeviceKind::Software => "software",
        DeviceKind::StandIn => "stand-in",
        _ => "other",
    }
}

/// What follows the device's name in text.
pub fn mark(device: &Device) -> &'static str {
    match device.info().kind {
        DeviceKind::Hardware => "",
        DeviceKind::Software => " [software adapter]",
        DeviceKind::StandIn => " [stand-in]",
        _ => " [not hardware]",
    }
}

pub fn marked(device: &Device) -> String {
    format!("{device}{}", mark(device))
}
