//! Reason codes, by which programs tell causes apart without reading a message.

use super::words;

words! {
    ReasonCode {
        Kept = "Kept",
        DataDiskWouldBeDeleted = "DataDiskWouldBeDeleted",
        NotOwned = "NotOwned",
        MachineVmUnknown = "MachineVmUnknown",
    }
}
